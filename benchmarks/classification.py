"""Cross-validated accuracy beside QDA, with all the labels and with a tenth of them."""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import RepeatedStratifiedKFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ppmix


def mixture(model):
    def predict(x, y, known, new):
        labels = np.where(np.isin(np.arange(len(y)), known), y, None)
        return ppmix.fit(x, model, labels=labels, n_components=len(set(y))).predict(new)

    return predict


def qda(x, y, known, new):
    """With shrinkage, because plain QDA refuses a class with fewer rows than columns."""
    model = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage="auto")
    return make_pipeline(StandardScaler(), model).fit(x[known], y[known]).predict(new)


METHODS = {
    "dnw": mixture(ppmix.models.dnw()),
    "student_t": mixture(ppmix.models.student_t()),
    "QDA": qda,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(f"| data | labels | {' | '.join(METHODS)} |\n|{'---|' * (len(METHODS) + 2)}")
    for name in ("iris", "wine", "breast_cancer"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for share in (1.0, 0.1):
            scores = []
            for train, test in RepeatedStratifiedKFold(n_repeats=2, random_state=0).split(x, y):
                known = np.arange(len(train))
                if share < 1:
                    known = train_test_split(
                        known, train_size=share, stratify=y[train], random_state=0
                    )[0]
                guesses = (
                    method(x[train], y[train], known, x[test]) for method in METHODS.values()
                )
                scores.append([np.mean(guess == y[test]) for guess in guesses])
            cells = (f"{score:.3f}" for score in np.mean(scores, axis=0))
            print(f"| {name} | {share:.0%} | {' | '.join(cells)} |", flush=True)
