"""What the layers of all frameworks share. Private, and free of any framework's imports."""
