"""The peers, each a program that imports only what it needs, since start-up is measured."""
