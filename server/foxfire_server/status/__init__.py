"""What the server says of itself: a page for people, and a description of its REST routes."""
