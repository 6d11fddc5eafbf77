"""The devices that tests run on."""
