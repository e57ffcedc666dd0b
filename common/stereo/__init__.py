"""Multi-view stereo that refines a frame's prior depth. `estimator.py` has the entry point."""
