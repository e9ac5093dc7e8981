"""The advice was cython, for best_path_score. Build it first: cythonize -i viterbi_compiled.pyx"""

from tagging import tag_all
from viterbi_compiled import best_path_score

tag_all(best_path_score)
