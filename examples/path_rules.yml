path_rules:
  - ['weight$', [fsdp, null]]
