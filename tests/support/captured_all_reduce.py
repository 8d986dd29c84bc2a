"""One of two processes that capture an all-reduce in a CUDA graph, and replay it. Arguments: the rank, and a file."""

import os
import sys

import torch
import torch.distributed as dist

from manylora.kernels.stream import CudaStream
from manylora.worker.comm.distributed import NcclGroup

if __name__ == "__main__":
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    stream = CudaStream(torch.device("cuda", rank))
    group = NcclGroup(dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options()))
    x = torch.zeros(4096, dtype=torch.bfloat16, device=stream.device)
    group.all_reduce(x)  # connects, which a capture could not
    replay = stream.capture(lambda: (x.mul_(2), group.all_reduce(x), x.add_(1)))
    for value in (1, 5):
        x.fill_(value * (rank + 1))
        replay()
        print(x.unique().tolist(), flush=True)
    store.set(f"done {rank}", "")
    store.wait([f"done {1 - rank}"])
    os._exit(0)  # NCCL's own teardown would wait for the graph to be freed
