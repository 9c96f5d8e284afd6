"""How well each recipe ranks the anomalies among the rows that it was fitted to, as an AUC.

The CSV file has a header, columns of numbers, and the class last. No fit sees the class. The
defaults suit the Statlog Shuttle data (Jason Catlett, UCI repository), as R's mlbench has them:

    Rscript -e 'data(Shuttle, package="mlbench"); write.csv(Shuttle, "shuttle.csv", row.names=F)'
    python benchmarks/anomalies.py shuttle.csv
"""

import argparse
from pathlib import Path

import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

import ppmix


def scores(x):
    fit = ppmix.fit(x)
    clusters = fit.clusters()
    robust = ppmix.fit(x, ppmix.models.student_t(noise=True), n_components=1)
    return {
        "default fit": fit.outlier_score(x),
        "its clusters of 2% or more": clusters.outlier_score(x, min_weight=0.02),
        "its clusters of 5% or more": clusters.outlier_score(x),
        "its clusters of 10% or more": clusters.outlier_score(x, min_weight=0.1),
        "one Student-t with noise": robust.outlier_score(x),
        "isolation forest": -IsolationForest(random_state=0).fit(x).score_samples(x),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", type=Path)
    parser.add_argument("--ordinary", default="Rad.Flow", help="the class that is no anomaly")
    parser.add_argument("--drop", nargs="*", default=["High"], help="classes to leave out")
    parser.add_argument("--rows", type=int, default=3000, help="in each subsample")
    parser.add_argument("--seeds", type=int, default=5, help="the number of subsamples")
    arguments = parser.parse_args()

    table = pd.read_csv(arguments.csv)
    classes = table.pop(table.columns[-1]).astype(str)
    table = table[~classes.isin(arguments.drop)]
    is_anomaly = classes[table.index] != arguments.ordinary
    if is_anomaly.nunique() < 2:
        parser.error(f"--ordinary must name one of two or more classes: {sorted(set(classes))}")
    print(f"{len(table):,} rows, of which {is_anomaly.mean():.1%} are anomalies")

    areas = []
    for seed in range(arguments.seeds):
        x = table.sample(min(arguments.rows, len(table)), random_state=seed)
        truth = is_anomaly[x.index]
        areas.append({name: roc_auc_score(truth, score) for name, score in scores(x).items()})
    print(pd.DataFrame(areas).agg(["mean", "min", "max"]).T.round(3))


if __name__ == "__main__":
    main()
