"""Small models with their data, for whichever backend the process has."""

import numpy as np

rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(70, 8, 8, 2)).astype(np.float32)
TEXTS = rng.integers(1, 20, (70, 9)) * (np.arange(9) < rng.integers(1, 10, (70, 1)))
LABELS = rng.integers(0, 3, 70)


def embedded(layers, x, mask_zero):
    # The penalty makes TensorFlow's gradient dense. Its Adam squares a sparse one row by row,
    # before the rows of a repeated token are added up, which no other backend does.
    return layers.Embedding(20, 8, mask_zero=mask_zero, embeddings_regularizer="l2")(x)


def convnet(layers, x):
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", use_bias=False)(x))
    x = layers.SeparableConv2D(6, 3, activation="gelu")(layers.ReLU()(x))
    return layers.Dropout(0.2)(layers.Flatten()(layers.MaxPooling2D()(x)))


def transformer(layers, x):
    x = embedded(layers, x, True)
    attended = layers.MultiHeadAttention(2, 4, use_bias=False)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    return layers.GlobalAveragePooling1D()(layers.Dense(8, "silu")(x))


def lstm(layers, x):
    return layers.LSTM(6)(layers.LSTM(5, return_sequences=True)(embedded(layers, x, False)))


def masked_recurrent(layers, x):
    x = embedded(layers, x, True)
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.2))(x)
    x = layers.GRU(4, return_sequences=True, go_backwards=True)(x)
    return layers.SimpleRNN(4)(layers.GRU(4, return_sequences=True, reset_after=False)(x))


BODIES = {each.__name__: each for each in (convnet, transformer, lstm, masked_recurrent)}


def build(name, optimizer="adam", **options):
    """Returns a compiled model, whose weights follow from a seed, and its inputs."""
    import keras

    keras.utils.set_random_seed(0)
    data = IMAGES if name == "convnet" else TEXTS
    inputs = keras.Input(data.shape[1:], dtype=data.dtype.name)
    features = BODIES[name](keras.layers, inputs)
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax", dtype="float32")(features))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model, data


def losses(model, x, y=LABELS, **options):
    options = {"epochs": 3, "batch_size": 16, "shuffle": False, "verbose": 0} | options
    return model.fit(x, y, **options).history["loss"]
