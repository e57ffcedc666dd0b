"""Rerun entity paths of the corpus's format and of the derived layers."""

APPLICATION_ID = "arkitscenes"
TIMELINE = "video_time"

# Fixed by the corpus's format.
WORLD = "/world"
RIG = f"{WORLD}/rig_00"
WIDE = f"{RIG}/cam_00"
ULTRAWIDE = f"{RIG}/cam_01"
CAMERA = {"wide": WIDE, "ultrawide": ULTRAWIDE}
LOWRES_PINHOLE = f"{WIDE}/pinhole_lowres"
LIDAR = f"{LOWRES_PINHOLE}/depth"
LIDAR_CONFIDENCE = f"{LOWRES_PINHOLE}/confidence"
LASER = f"{WIDE}/pinhole/depth_gt"
GT_WORLD = f"{WORLD}/gt"
GT_RIG = f"{GT_WORLD}/rig_00"
GT_PINHOLE = f"{GT_RIG}/cam_00/pinhole"
GT_DEPTH = f"{GT_PINHOLE}/depth"
LENS_COEFFICIENTS = "simplecv.components.DistortionCoefficients"

# Written by `ingest`.
USER_MASK = f"{WIDE}/pinhole/user_mask"

# Written by `publish`.
RECTIFIED_PINHOLE = f"{ULTRAWIDE}/pinhole_rect"
LABEL_PINHOLES = {"wide": f"{WIDE}/pinhole_labels", "ultrawide": RECTIFIED_PINHOLE}
LIDAR_PINHOLE = f"{WIDE}/pinhole_lidar"
LASER_PINHOLE = f"{WIDE}/pinhole_laser"
LASER_LIDAR_PINHOLE = f"{WIDE}/pinhole_laser_lidar"


def get_pinhole_entity(camera: str) -> str:
    return f"{CAMERA[camera]}/pinhole"


def get_video_entity(camera: str) -> str:
    return f"{get_pinhole_entity(camera)}/video"


def get_valid_mask_entity(camera: str) -> str:
    return f"{get_pinhole_entity(camera)}/pictured"
