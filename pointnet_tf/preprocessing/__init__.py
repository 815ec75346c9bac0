"""From a `Cloud` to the network's input. Training, validation, `evaluate` and `predict` all use one `Preprocessor`.

`fitting` fills the card from the training data. `base` applies it to a cloud: valid points, units, up axis and channel
ranges. `objects` and `blocks` then normalize a whole object, or partition a scene.
"""
