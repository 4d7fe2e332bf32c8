"""A pytest plugin that adds a device which computes on the CPU and keeps a GPU's rules.

Its tensors refuse to become arrays or to meet CPU tensors, so the GPU tests find misplaced tensors
on any machine. It says nothing about CUDA's kernels or speed. Registering a device changes PyTorch
for the whole process, so load this in a process of its own.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.half]

    def _lazy_init(self):
        pass


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"Remote({self.inner})"

    def __deepcopy__(self, memo):
        copy = Remote(self.inner.clone()).requires_grad_(self.requires_grad)
        copy._is_param = isinstance(self, torch.nn.Parameter)
        return copy

    def tolist(self):
        return self.inner.tolist()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **kwargs or {})


def run(op, *args, **kwargs):
    leaves, shape = pytree.tree_flatten((args, kwargs))
    checked = (args[0], args[2:]) if op.overloadpacket in INDEXING else (args, kwargs)
    local = (t for t in pytree.tree_leaves(checked) if torch.is_tensor(t) and t.is_cpu)
    if op is not aten.copy_.default and any(t.dim() for t in local):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")

    def unwrap(leaf):
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return leaf.inner if isinstance(leaf, Remote) else leaf

    inner = [unwrap(leaf) for leaf in leaves]
    inner_args, inner_kwargs = pytree.tree_unflatten(inner, shape)
    result = op(*inner_args, **inner_kwargs)
    if (kwargs.get("device") or DEVICE).type == "cpu":
        return result
    changed = dict(zip(map(id, inner), leaves, strict=True)) if op._schema.is_mutable else {}
    return pytree.tree_map_only(
        torch.Tensor, lambda t: changed[id(t)] if id(t) in changed else Remote(t), result
    )


FACTORIES = torch.library.Library("aten", "IMPL")
for factory in aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step:
    FACTORIES.impl(factory, lambda *a, op=factory, **k: run(op, *a, **k), "PrivateUse1")
AUTOCAST = torch.library.Library("_", "IMPL")
AUTOCAST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
