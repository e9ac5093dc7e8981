"""The advice was fix-io: the same requests, eight at a time."""

import time
from concurrent.futures import ThreadPoolExecutor

from scoring import USERS, feature_store, fetch_features, score

with feature_store() as address, ThreadPoolExecutor(8) as pool:
    began = time.perf_counter()
    scores = [score(features) for features in pool.map(lambda user: fetch_features(address, user), USERS)]
    print(time.perf_counter() - began, sum(scores))
