"""The entry point of mirror detection."""

from splatlabel.common.scan.views import Views
from splatlabel.stages.fuse.mirrors.apertures import find_apertures, is_seen_through
from splatlabel.stages.fuse.mirrors.border_detection import detect_by_border
from splatlabel.stages.fuse.mirrors.keyframes import load_keyframes
from splatlabel.stages.fuse.mirrors.reflection_detection import detect_by_reflection
from splatlabel.stages.fuse.specular_region import SpecularRegion


def find_mirrors(views: Views, distance_m: float) -> list[SpecularRegion]:
    """Return the mirrors that the wide training views show. `distance_m` is the scan's median depth.

    One mirror may give two regions: a verified one, and an unverified one where its outline is uncertain.
    """
    frames = views.get_training_frames("wide")
    if not frames:
        return []
    keyframes = load_keyframes(views, frames, distance_m)
    apertures = find_apertures(keyframes)
    if not apertures or not keyframes.is_measured.any():
        return []
    mirrors = detect_by_reflection(keyframes, apertures)
    unexplained = [aperture for aperture in apertures if not is_seen_through(keyframes, aperture, mirrors)]
    return mirrors + detect_by_border(keyframes, unexplained)
