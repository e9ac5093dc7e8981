"""Where frames come from: videos, cameras, streams, images, bags and raw bytes."""
