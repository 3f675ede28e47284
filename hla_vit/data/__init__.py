"""Feeds a network: opens packs, orders their images and turns pixels into input."""
