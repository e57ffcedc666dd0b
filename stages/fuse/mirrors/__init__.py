"""Detection of mirrors from the LiDAR frames, before fusion."""

from splatlabel.stages.fuse.mirrors.detection import find_mirrors

__all__ = ["find_mirrors"]
