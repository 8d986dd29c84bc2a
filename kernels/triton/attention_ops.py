"""Plans and launches attention. Short tiles, as of decodes, and long ones have a launch each, with its own sizes."""

import torch
from torch import Tensor

from manylora.kernels.interface import Attention, Batch, StepShape
from manylora.kernels.triton import attention as kernels
from manylora.kernels.triton.base import TritonBase, blocks, power_of_2
from manylora.kernels.triton.splitting import task_list
from manylora.protocol.commands import BLOCK_TOKENS, Ints

_MERGED_QUERIES, _MERGED_SPLITS = 4, 8  # at once, by one program


def _kv_scales(cache: Tensor, attention: Attention) -> tuple[float, float] | tuple[None, None]:
    """Triton compiles anew for some values of an integer, but never for those of a float."""
    key_scale, value_scale = attention.kv_scales
    return (float(key_scale), float(value_scale)) if cache.dtype == torch.uint8 else (None, None)


class AttentionOps(TritonBase):
    def block_shape(self, kv_heads: int, head_size: int) -> tuple[int, ...]:
        return (2, kv_heads, BLOCK_TOKENS, head_size)

    def store_kv(self, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        pairs = 0 if attention.rotary is None else attention.rotary.shape[1] // 2
        self.launch(
            kernels.store_kv,
            (len(qkv), blocks(attention.heads + 2 * attention.kv_heads, 16)),
            *(qkv, cache, batch.positions, batch.rows, batch.block_tables, attention.rotary, attention.query_scales),
            batch.block_tables.shape[1],
            *_kv_scales(cache, attention),
            HEADS=attention.heads,
            KV_HEADS=attention.kv_heads,
            SIZE=attention.head_size,
            PAIRS=pairs,
            BLOCK_H=16,
            BLOCK_P=power_of_2(pairs),
            BLOCK_D=power_of_2(attention.head_size),
        )

    def _sizes(self, head_size: int, *, for_prompts: bool) -> dict[str, int]:
        """Returns a launch's settings. Heads of over 256 bytes need smaller tiles, to fit."""
        settings = self.settings["attention, prompts" if for_prompts else "attention, decodes"]
        row_bytes = power_of_2(head_size, 16) * self.dtype.itemsize
        if row_bytes <= 256:
            return settings
        if for_prompts and row_bytes == 512 and self.dtype.itemsize == 2:
            return self.settings["attention, wide prompts"]
        keys = max(16, 16384 // row_bytes // (2 if for_prompts else 1))
        return settings | {"rows": 32, "keys": keys, "stages": 1 if row_bytes > 512 else settings["stages"]}

    def _tile_rows(self, group: int, head_size: int, *, for_prompts: bool) -> int:
        """Returns the rows of an attention tile: its queries, times the `group` of heads that share a KV head."""
        return power_of_2(group, self._sizes(head_size, for_prompts=True)["rows"] if for_prompts else 16)

    def _filling_tasks(self, kv_heads: int, *, for_prompts: bool) -> int:
        """Returns how many attention tasks it takes to fill the GPU."""
        programs = self.settings["attention, prompts" if for_prompts else "attention, decodes"]["programs"]
        return blocks(programs * self.processors, kv_heads)

    def tile_tokens(self, shape: StepShape) -> int:
        group = shape.heads // shape.kv_heads
        return self._tile_rows(group, shape.head_size, for_prompts=shape.has_prompts) // group

    def attention_tasks(self, tiles: Ints, keys: Ints, shape: StepShape) -> tuple[Ints, ...]:
        """Lists the tasks of the short tiles, and in a step with prompts those of the long ones."""
        group, sequences = shape.heads // shape.kv_heads, min(shape.tokens, shape.max_rows)
        short_tokens = self._tile_rows(group, shape.head_size, for_prompts=False) // group
        is_short = tiles[:, 1] <= short_tokens
        most_tiles = (
            min(shape.tokens, shape.tokens // self.tile_tokens(shape) + sequences) if shape.has_prompts else sequences
        )
        most_short = sequences if short_tokens < self.tile_tokens(shape) else most_tiles
        filling = self._filling_tasks(shape.kv_heads, for_prompts=False)
        short = task_list(tiles[is_short], keys[is_short], most_short, filling, max(filling, most_short), least_keys=64)
        if not shape.has_prompts:
            return (short,)
        # A long tile's partial results are large, so these are split only until the GPU is full.
        filling = self._filling_tasks(shape.kv_heads, for_prompts=True)
        return short, task_list(tiles[~is_short], keys[~is_short], most_tiles, filling, filling, least_keys=512)

    def attend(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, attention: Attention) -> None:
        for tasks, for_prompts in zip(batch.tasks, (False, True), strict=False):
            self._attend(out, qkv, cache, batch, attention, tasks, for_prompts=for_prompts)

    def _attend(
        self,
        out: Tensor,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        attention: Attention,
        tasks: Tensor,
        *,
        for_prompts: bool,
    ) -> None:
        settings = self._sizes(attention.head_size, for_prompts=for_prompts)
        kv_heads, size, group = attention.kv_heads, attention.head_size, attention.heads // attention.kv_heads
        rows, features = self._tile_rows(group, size, for_prompts=for_prompts), power_of_2(size, 16)
        programs = num_partials = len(tasks) - 1
        if for_prompts:  # the list has room for far more tasks than most steps have
            filling = self._filling_tasks(kv_heads, for_prompts=True)
            programs, num_partials = min(programs, blocks(len(qkv) * group, rows) + filling), 2 * filling
        partials, log_sums = (self._scratch(num_partials, kv_heads, rows, width) for width in (size, 1))
        stages = min(settings["stages"], 2 if attention.bias is not None else 9)
        key_scale, value_scale = _kv_scales(cache, attention)
        if key_scale is not None and self.has_fp8:  # then one instruction converts two values
            cache = cache.view(torch.float8_e4m3fn)
        sizes = {"HEADS": attention.heads, "KV_HEADS": kv_heads, "SIZE": size, "BLOCK_M": rows, "BLOCK_D": features}
        self.launch(
            kernels.attend,
            (kv_heads, min(programs, 2**15)),
            *(out, partials, log_sums, qkv, cache, batch.positions, tasks, batch.block_tables),
            *(attention.bias, attention.sinks),
            batch.block_tables.shape[1],
            attention.window or 2**30,
            0 if attention.bias is None else attention.bias.shape[1] // 2,
            float(attention.scale) * (key_scale or 1),
            float(attention.soft_cap) or None,
            value_scale,
            QKV_STRIDE=qkv.shape[1],
            CAUSAL=attention.causal,
            BIAS_BY_KEY=attention.bias_by_key,
            FOR_PROMPTS=for_prompts,
            BLOCK_N=settings["keys"],
            **sizes,
            num_warps=settings["warps"],
            num_stages=stages,
        )
        self.launch(
            kernels.merge_splits,
            (kv_heads, self._filling_tasks(kv_heads, for_prompts=False)),
            *(out, partials, log_sums, tasks),
            BLOCK_Q=_MERGED_QUERIES,
            BLOCK_S=_MERGED_SPLITS,
            **sizes,
        )
