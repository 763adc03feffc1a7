"""The trainer. `job` reads and checks what the user asked for, `startup` builds the parts, `loop` runs them."""
