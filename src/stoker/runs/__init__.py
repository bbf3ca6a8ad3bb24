"""What a run leaves behind and shows: its folder, records, display and TensorBoard logs."""
