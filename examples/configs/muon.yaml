optimizer:
  optimizer_type: muon
  learning_rate: 1.6e-2
  splits:
    - match: .*qkv # Queries, keys and values share one weight, but are three matrices.
      parts: 3
