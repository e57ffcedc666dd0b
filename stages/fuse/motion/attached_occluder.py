"""An occluder that moves with the camera, such as a gripper.

It hides the same scene point in many views, so one frame's votes find only part of it, and none while the camera rests.
Averaged over the scan in image coordinates, the votes show all of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splatlabel.common.array_types import BoolArray
from splatlabel.common.image.ops import dilate_mask, open_mask
from splatlabel.stages.fuse.motion.voting import Votes

_MIN_DISAGREEMENT = 0.3
_MIN_VOTED_VIEWS = 4
_SURROUNDING_RADIUS = 10  # in voting pixels: a gripper opens and closes


@dataclass(frozen=True, eq=False)
class AttachedOccluder:
    core_mask: BoolArray
    """The pixels whose colour keeps contradicting the other views."""

    @staticmethod
    def from_votes(votes: Sequence[Votes]) -> "AttachedOccluder | None":
        """Return the occluder that the `votes` on frames from the whole scan show, if any."""
        other_counts = np.array([vote.other_colour for vote in votes], np.float32)
        total_counts = other_counts + np.array([vote.same_colour for vote in votes])
        voted_view_counts = np.count_nonzero(total_counts, axis=0)
        disagreement = (other_counts / np.maximum(total_counts, 1)).sum(0) / np.maximum(voted_view_counts, 1)
        mask = open_mask((disagreement > _MIN_DISAGREEMENT) & (voted_view_counts >= _MIN_VOTED_VIEWS), 1)
        return AttachedOccluder(mask) if mask.any() else None

    @property
    def surrounding_mask(self) -> BoolArray:
        return dilate_mask(self.core_mask, _SURROUNDING_RADIUS)

    def compute_mask(self, votes: Votes) -> BoolArray:
        """Return the occluder's pixels in one frame: the core, and the pixels around it that no majority confirms."""
        is_unconfirmed = votes.other_colour >= _MIN_DISAGREEMENT * (votes.same_colour + votes.other_colour)
        return dilate_mask(self.core_mask | open_mask(self.surrounding_mask & is_unconfirmed, 1), 1)
