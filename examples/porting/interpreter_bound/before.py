"""Tags sequences with a network and a Viterbi search. The search is plain Python."""

from tagging import tag_all
from viterbi import best_path_score

tag_all(best_path_score)
