"""Fine-tunes a ResNet-18 from Hugging Face on scikit-learn's digits, in plain Keras.

    python examples/keras_finetune.py [--epochs 3] [--cluster ADDRESS]

It first trains a new last layer on the frozen network, and then all of it. Only `main` knows of
Teletensor. It needs the [examples] extra, and [server] too unless --cluster or TELETENSOR_CLUSTER
names a running worker.
"""

import argparse
import os
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.datasets import load_digits

import teletensor as tt

MODEL = "timm/resnet18.a1_in1k"
SIZE, HELD_OUT = 32, 500  # The side to which images are scaled, and how many are not trained on.


def pretrained_resnet() -> Any:
    """Builds ResNet-18 up to its pooled features, and gives it the published weights."""
    import keras
    from keras import layers

    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def convolved(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        filters = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)  # From PyTorch's order of axes.
        side, *_, outputs = filters.shape
        convolution = layers.Conv2D(outputs, side, stride, use_bias=False)
        normalization = layers.BatchNormalization(epsilon=1e-5)
        x = normalization(convolution(layers.ZeroPadding2D(side // 2)(x)))
        convolution.set_weights([filters])
        parts = ("weight", "bias", "running_mean", "running_var")
        normalization.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    images = keras.Input((SIZE, SIZE, 3))
    x = layers.ReLU()(convolved(images, "conv1", "bn1", stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in weights
        y = layers.ReLU()(convolved(x, f"{name}.conv1", f"{name}.bn1", stride=1 + shrinks))
        if shrinks:
            x = convolved(x, f"{name}.downsample.0", f"{name}.downsample.1", stride=2)
        x = layers.ReLU()(x + convolved(y, f"{name}.conv2", f"{name}.bn2"))
    return keras.Model(images, layers.GlobalAveragePooling2D()(x))


def fine_tune(epochs: int) -> None:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    digits = load_digits()
    order = np.random.permutation(len(digits.target))
    x, y = digits.images[order, ..., None].repeat(3, -1), digits.target[order]
    resnet = pretrained_resnet()
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            layers.Rescaling(1 / 4, offset=-2),  # From 0 to 16, to about the range it has seen.
            layers.Resizing(SIZE, SIZE),
            resnet,
            layers.Dense(10, activation="softmax"),
        ]
    )
    for is_tuning, rate in ((False, 1e-2), (True, 3e-4)):
        for layer in resnet.layers:
            # So few images would only spoil the normalizations' statistics.
            layer.trainable = is_tuning and not isinstance(layer, layers.BatchNormalization)
        schedule = keras.optimizers.schedules.CosineDecay(rate, epochs * (len(x) - HELD_OUT) // 32)
        optimizer = keras.optimizers.AdamW(schedule, global_clipnorm=1)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        model.fit(x[HELD_OUT:], y[HELD_OUT:], batch_size=32, epochs=epochs, verbose=2)
        _, accuracy = model.evaluate(x[:HELD_OUT], y[:HELD_OUT], verbose=0)
        print(f"held-out accuracy {'after' if is_tuning else 'before'} fine-tuning: {accuracy:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=3, help="of each of the two stages")
    parser.add_argument(
        "--cluster", default=os.environ.get("TELETENSOR_CLUSTER"), metavar="ADDRESS"
    )
    arguments = parser.parse_args()
    tt.keras.use()  # Before Keras is imported, which is why the functions above do that.
    with tt.connect(arguments.cluster) if arguments.cluster else tt.local():
        fine_tune(arguments.epochs)


if __name__ == "__main__":
    main()
