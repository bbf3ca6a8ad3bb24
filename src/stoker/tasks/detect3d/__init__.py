"""3D boxes from one camera."""
