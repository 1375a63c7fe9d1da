"""scikit-learn, unchanged, on data that stays on a worker.

    python examples/scikit_learn.py [--cluster HOST:PORT]

It needs the [examples] extra, and [server] too unless --cluster names a running worker.
"""

import argparse
import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is imported.

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import teletensor as tt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--cluster", metavar="HOST:PORT", help="a running worker; default: start one"
    )
    cluster = parser.parse_args().cluster
    sklearn.set_config(array_api_dispatch=True)
    images, labels = load_digits(return_X_y=True)

    # With float32 as the default, scikit-learn would round large integers.
    with (
        tt.connect(cluster, default_float=tt.float64)
        if cluster
        else tt.local(default_float=tt.float64)
    ) as context:
        x, y = tt.asarray(images), tt.asarray(labels)
        before = context.stats().bytes_received
        model = make_pipeline(
            StandardScaler(), PCA(40, svd_solver="full"), LinearDiscriminantAnalysis()
        )
        model.fit(x[:1500], y[:1500])
        accuracy = model.score(x[1500:], y[1500:])
        received = context.stats().bytes_received - before
        print(f"The principal components are on {model[1].components_.device}.")
        print(f"{received:,} bytes came back, for {x.nbytes:,} bytes of data.")
        print(f"Accuracy on held-out digits: {accuracy:.3f}")


if __name__ == "__main__":
    main()
