# Replaces one built-in knob and adds two.
max-num-batched-tokens: [2048, 4096, 8192]
block-size: [16, 32]
stream-interval: {low: 1, high: 5, step: 2}
