"""The bodies that a simulation adds to its room."""

from functools import partial

from splatlabel.common.array_types import Float64Array
from splatlabel.simulate import Simulation
from splatlabel.simulate.bodies import Body
from splatlabel.simulate.handheld import Gripper, Hand
from splatlabel.simulate.noise import create_effect_rng
from splatlabel.simulate.person import Person
from splatlabel.simulate.props import MovedBox, generate_desk, generate_standing_mirror
from splatlabel.simulate.room import Room
from splatlabel.simulate.trajectory import Trajectory


class Scene:
    def __init__(self, simulation: Simulation, room: Room, trajectory: Trajectory) -> None:
        create_rng = partial(create_effect_rng, simulation.seed)
        self.static_bodies = [generate_desk(create_rng("desk"), trajectory)] if trajectory.is_at_desk else []
        if simulation.standing_mirror:
            time_s = 0.4 * simulation.seconds
            self.static_bodies += generate_standing_mirror(create_rng("mirror"), room, trajectory, time_s)
        self._movers: list[Person | MovedBox] = []
        if simulation.person:
            self._movers.append(Person(create_rng("person"), room, trajectory))
        if simulation.moved_box:
            self._movers.append(MovedBox(create_rng("box"), room, trajectory, simulation.seconds / 2))
        self._hand = Hand(create_rng("hand")) if simulation.hand else None
        self._gripper = Gripper(create_rng("gripper")) if simulation.gripper else None

    def get_room_bodies(self, time_s: float) -> list[Body]:
        """Return every body that does not move with the camera."""
        return self.static_bodies + [body for mover in self._movers for body in mover.get_bodies(time_s)]

    def get_hand_bodies(self, time_s: float, world_from_camera: Float64Array) -> list[Body]:
        return self._hand.get_bodies(time_s, world_from_camera) if self._hand else []

    def get_gripper_bodies(self, time_s: float, world_from_camera: Float64Array) -> list[Body]:
        return self._gripper.get_bodies(time_s, world_from_camera) if self._gripper else []
