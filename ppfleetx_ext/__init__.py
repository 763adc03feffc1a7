"""Branch, dynamic axial and data parallelism on `paddle.distributed`. It knows nothing of proteins.

`scg` builds the process mesh, `transport` moves tensors, and `collectives` makes that differentiable.
`bp`, `dap`, `stages` and `dp` each have a `grad_sync`, which `syncing` calls in that order.
A model sees only a `layout.Layout`. `lifeline` ends all ranks when one is lost.
"""
