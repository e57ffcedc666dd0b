"""The simulated rooms. Hyperparameters are chosen on the tuning rooms, and results are reported on the test rooms."""

from splatlabel.simulate import Simulation


def _create_simulation(**settings: float) -> Simulation:
    return Simulation(fps=20, **settings)


TUNING_ROOMS = {
    "study": _create_simulation(
        seed=21, clutter=12, mirror=True, lidar_error=1.5, lidar_memory_s=1, drift=1.5, mount_error=1
    ),
    "hall": _create_simulation(seed=22, room_scale=1.3, clutter=4, lidar_memory_s=0.3, portrait=True),
}
TEST_ROOMS = {
    "den": _create_simulation(seed=31, room_scale=0.8, clutter=24, mirror=True, lidar_memory_s=2, mount_error=0.5),
    "loft": _create_simulation(
        seed=32, room_scale=1.4, clutter=8, lidar_error=0.7, lidar_memory_s=0.5, drift=3, mount_error=2
    ),
    "office": _create_simulation(seed=33, mirror=True, lidar_error=2.5, lidar_memory_s=1, drift=0.5, portrait=True),
}
SIMULATED_NETWORK_ROOMS = ("den", "loft")
ABLATION_ROOM = TUNING_ROOMS["study"].model_copy(update={"seconds": 14.0})
