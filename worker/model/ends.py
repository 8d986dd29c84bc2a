"""The model's two ends: the embedding before the layers, and the head after them.

They run outside recorded steps, since an adapter may bring its own embedding rows, head or vocabulary.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from manylora.kernels.batching import group_by_adapter
from manylora.kernels.interface import Kernels, Routing
from manylora.model.layout import Layout
from manylora.protocol.commands import NO_ADAPTER, Ints
from manylora.worker.adapters.loading import AdapterSlice
from manylora.worker.adapters.tables import PointerTables
from manylora.worker.comm.groups import TPGroup
from manylora.worker.model.inputs import Inputs
from manylora.worker.model.weights import Weights


class Ends:
    def __init__(
        self, weights: Weights, layout: Layout, kernels: Kernels, group: TPGroup, tables: PointerTables, max_rows: int
    ) -> None:
        self._weights = weights
        self._layout = layout
        self._kernels = kernels
        self._group = group
        self._tables = tables
        rows = max_rows if layout.is_last_stage else 0
        self._normed = kernels.buffer(rows, layout.spec.hidden_size)
        self._logits = kernels.buffer(rows, len(layout.axes["vocab"]), torch.float32)
        self._scale = torch.tensor(layout.spec.embedding_scale, dtype=kernels.dtype).item()  # rounded as in training

    def _adapters(self, slots: Ints) -> dict[int, AdapterSlice]:
        """Returns, by slot, those of the adapters in `slots` that change an end."""
        special = self._tables.changing_the_ends
        return {slot: special[slot] for slot in np.unique(slots).tolist() if slot in special} if special else {}

    def embed(self, out: Tensor, inputs: Inputs, side: str = "") -> None:
        """Writes the first layer's input to `out` [tokens, hidden]. `side` is ENCODER for a source."""
        kernels, tokens = self._kernels, inputs.tokens
        cell = self._layout.cell((None, f"{side}embedding"))
        assert cell is not None
        kernels.embed(out, self._weights.embeddings[f"{side}embedding"], tokens, self._layout.axes["vocab"].start)
        if inputs.routing and (adapters := self._adapters(inputs.slots)):
            for slot, adapter in adapters.items():
                for patch in adapter.patches.get("embedding", ()):
                    rows = torch.searchsorted(patch.tokens, tokens, out_int32=True).clamp_(max=len(patch.tokens) - 1)
                    own = torch.empty_like(out)
                    is_own = (patch.tokens[rows] == tokens) & (inputs.routing.slots == slot)
                    kernels.embed(own, patch.weight, rows, 0)
                    torch.where(is_own[:, None], own, out, out=out)
            widest = max(self._layout.spec.vocab_size, *(adapter.vocab_size for adapter in adapters.values()))
            kernels.adapt_embedding(out, tokens, self._layout.vocab_share(widest), cell, inputs.routing)
        self._group.all_reduce(out)
        if self._scale != 1:
            out *= self._scale
        if positions := self._weights.embeddings.get(f"{side}positions"):
            learned = torch.empty_like(out)
            kernels.embed(learned, positions, inputs.batch.positions, -self._layout.spec.position_offset)
            out += learned
        if norm := self._weights.norms.get(f"{side}embedding_norm"):
            kernels.norm(out, out, None, norm, inputs.routing)
        self._couple(out, f"{side}coupling", inputs.routing)

    def _couple(self, x: Tensor, kind: str, routing: Routing | None) -> None:
        """Applies the two couplings of an invertible adapter, or of its inverse, to x in place."""
        for name in (f"{kind}.0", f"{kind}.1"):
            if routing and name in routing.bottlenecks:
                cell = (self._layout.table_rows[name], 0)
                self._kernels.bottleneck(x, x.to(self._kernels.activation_dtype), cell, routing)

    def logits(self, hidden: Tensor, slots: Ints) -> tuple[Tensor, int]:
        """Returns this rank's share of the logits, and the size of the largest vocabulary among the rows' adapters.

        `slots` has each row's adapter. A row's logits are -inf past the end of its own vocabulary.
        """
        kernels, spec, head = self._kernels, self._layout.spec, self._weights.head
        adapters = self._adapters(slots)
        assert head is not None
        normed, logits = self._normed[: len(hidden)], self._logits[: len(hidden)]
        routing = self._route(slots, list(adapters))
        if norm := self._weights.norms.get("final_norm"):
            kernels.norm(normed, hidden, None, norm, routing)
        if spec.head_scale != 1 or not norm:
            kernels.add(normed, normed if norm else hidden, None, spec.head_scale)
        self._couple(normed, "uncoupling", routing)
        patches = {slot: adapter.patches["head"] for slot, adapter in adapters.items() if "head" in adapter.patches}
        own_heads = [slot for slot in patches if patches[slot][0].is_whole]
        with_lora = [slot for slot, adapter in adapters.items() if head.cell in adapter.entries]
        if not own_heads or not np.isin(slots, own_heads).all():
            on_base_head = [slot for slot in with_lora if slot not in own_heads]
            kernels.linear(logits, normed, head, self._route(slots, on_base_head))

        vocab_size = max([spec.vocab_size, *(adapter.vocab_size for adapter in adapters.values())])
        share = self._layout.vocab_share(vocab_size)
        if len(share) > logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, len(share) - logits.shape[1]))
        for slot, own in patches.items():  # an adapter's own rows of the head overwrite the base's logits
            rows = np.flatnonzero(slots == slot)
            routing = self._route(slots[rows], with_lora)
            where = kernels.stream.upload(rows)
            for patch in own:
                out = logits.new_empty(len(rows), len(patch.tokens))
                bias = None if head.bias is None else kernels.new_bias(head.bias[patch.tokens - share.start])
                own_head = replace(head, weight=patch.weight, bias=bias, bounds=(0, out.shape[1]))
                kernels.linear(out, normed[where], own_head, routing)
                logits[where[:, None], patch.tokens - share.start] = out
        if spec.logit_scale != 1:
            logits *= spec.logit_scale
        if spec.logit_soft_cap:
            kernels.soft_cap(logits, spec.logit_soft_cap)
        if any(adapter.vocab_size != spec.vocab_size for adapter in adapters.values()):
            sizes = [adapters[slot].vocab_size if slot in adapters else spec.vocab_size for slot in slots.tolist()]
            columns = torch.arange(share.start, share.stop, device=logits.device)
            logits.masked_fill_(columns >= kernels.stream.upload(np.array(sizes))[:, None], -torch.inf)
        return logits, vocab_size

    def _route(self, slots: Ints, wanted: list[int]) -> Routing | None:
        """Returns a Routing in which only the `wanted` slots keep their adapters, or None if no row has one."""
        if not wanted or not (is_wanted := np.isin(slots, wanted)).any():
            return None
        slots = np.where(is_wanted, slots, NO_ADAPTER).astype(np.int32)
        order, chunks = group_by_adapter(slots, self._kernels.chunk_tokens(len(slots)))
        tables, upload, count = self._tables, self._kernels.stream.upload, np.array([len(chunks)], np.int32)
        bottlenecks = tables.bottlenecks_of(slots)
        return Routing(tables.current, upload(order), upload(chunks), upload(count), upload(slots), bottlenecks)
