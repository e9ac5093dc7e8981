"""Scores users with a small network, after asking a slow feature store about each in turn."""

import time

from scoring import USERS, feature_store, fetch_features, score

with feature_store() as address:
    began = time.perf_counter()
    scores = [score(fetch_features(address, user)) for user in USERS]
    print(time.perf_counter() - began, sum(scores))
