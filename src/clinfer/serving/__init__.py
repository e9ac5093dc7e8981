"""A model server that speaks the Open Inference Protocol and OpenAI's API, on one machine or on Ray Serve."""

from clinfer.serving.cluster import ray_application, serve_on_ray
from clinfer.serving.options import ServeOptions
from clinfer.serving.server import serve

__all__ = ["ServeOptions", "ray_application", "serve", "serve_on_ray"]
