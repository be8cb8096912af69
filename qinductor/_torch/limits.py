"""The graphs that Dynamo keeps for a function, at the moment when it checks them against its limits."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from torch import nn
from torch._C._dynamo import eval_frame as cache
from torch._dynamo import cache_size, convert_frame, eval_frame, register_hook_for_recompile_user_context
from torch._dynamo import config as dynamo_config
from torch._dynamo.guards import DeletedGuardManagerWrapper, GuardManagerWrapper

from qinductor._torch.stack import compiled_call, frames

__all__ = ["Attempt", "before_each_compile"]


class Attempt:
    """Dynamo is about to compile a function. A graph goes by the ``id`` of the attempt that made it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        """``given`` are the variables of Dynamo's ``_compile``."""
        self._given, self._code = given, given["code"]
        self.id: Hashable = given["compile_id"]
        compiler = eval_frame.innermost_backend(given["compiler_fn"])
        self.backend = getattr(compiler, "compiler_fn", compiler)
        self.backend_arguments: Mapping[str, Any] = getattr(compiler, "kwargs", {})
        self.function: str = getattr(self._code, "co_qualname", self._code.co_name)
        self.recompile_limit: int = dynamo_config.recompile_limit

    def graphs(self) -> list[Hashable]:
        """The function's, of every backend, the last one used first."""
        return [entry.compile_id for entry in self._entries()]

    def modules(self) -> list[nn.Module]:
        """The one that was compiled, and those that the function is given or names."""
        values: list[Any] = [compiled_call().model, *map(self._given["globals"].get, self._code.co_names)]
        for value in self._given["locals"].values():
            values += value if type(value) in (tuple, list) else [value]
        return list({id(value): value for value in values if issubclass(type(value), nn.Module)}.values())

    def leave_out_of_limit(self, graphs: Collection[Hashable]) -> None:
        """Of ``recompile_limit``, for this attempt."""
        # torch 2.16 has a list for each region of `isolate_recompiles`, and counts only the present one.
        entries = self._given.get("cache_entries", self._entries())
        self._given["cache_size"].num_cache_entries_with_same_id_matched_objs -= sum(
            entry.compile_id in graphs and cache_size._has_same_id_matched_objs(self._given["frame"], entry)
            for entry in entries
        )

    def leave_out_of_accumulated_limit(self, graphs: Collection[Any]) -> None:
        """Of ``accumulated_recompile_limit``, which bounds both the graphs and the attempts so far."""
        size, number = self._given["cache_size"], self._given["compile_id"]
        total = "total_cache_entries_all_regions"
        vars(size)[total if hasattr(size, total) else "num_cache_entries"] -= len(graphs)
        is_halfway = 2 * number.frame_compile_id >= dynamo_config.accumulated_recompile_limit
        if is_halfway and any(graph.frame_id == number.frame_id for graph in graphs):
            del self._given["frame_state"]["_id"]  # Dynamo gives the function a new one, and counts from 0

    def drop(self, graphs: Collection[Hashable]) -> None:
        """Free graphs. An empty entry stays among ``graphs`` for each, since Dynamo can remove none."""
        for entry in [entry for entry in self._entries() if entry.compile_id in graphs]:
            guards, deleted = entry.guard_manager, DeletedGuardManagerWrapper("its adapters are gone")
            if isinstance(guards, DeletedGuardManagerWrapper):
                continue
            if hasattr(cache, "_invalidate_cache_entry"):
                cache._invalidate_cache_entry(guards, deleted)
            else:
                guards.extra_state.invalidate(entry, deleted)
            # Dynamo's finalizers hold the guards for as long as any class or function that they check lives.
            GuardManagerWrapper.__init__(guards)

    def limit_reached(self) -> tuple[str, int] | None:
        """The setting, and its value, for which Dynamo will run the function uncompiled and not raise."""
        reached, name = cache_size.exceeds_recompile_limit(
            self._given["cache_size"], self._given["compile_id"]
        )
        raises = self._given["one_graph"] or dynamo_config.fail_on_recompile_limit_hit
        return (name, getattr(dynamo_config, name)) if reached and not raises else None

    def _entries(self) -> list[Any]:
        return cache._debug_get_cache_entry_list(self._code)


def before_each_compile(see: Callable[[Attempt], None]) -> None:
    """Dynamo has no hook for this, but calls one for its logs after it counts and before it judges."""

    def hook() -> str:
        place = convert_frame.__file__, "_compile"
        caller = next(x for x in frames() if (x.f_code.co_filename, x.f_code.co_name) == place)
        given = dict(caller.f_locals)
        if given["frame"] is not None:  # a replay has none
            see(Attempt(given))
        return ""

    register_hook_for_recompile_user_context(hook)
