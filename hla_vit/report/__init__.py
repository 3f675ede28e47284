"""What people read: terminal output and HTML pages."""
