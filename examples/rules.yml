rules:
  - [vocab, tensor]
  - [mlp, tensor]
  - [embed, fsdp]
