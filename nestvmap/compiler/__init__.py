"""vmap under torch.compile.

Dynamo traces the user's function and a thin layer (`tracer`), but no rule. `nodes` turns each op
into one opaque graph node (`steps`), which runs the ordinary dispatcher. Dynamo runs the nodes on
fake tensors, which tells the layer each result's shape. AOTAutograd then runs them again and sees
the packed ops inside. Captured tensors are the nodes' arguments, so they get gradients and guards.
"""
