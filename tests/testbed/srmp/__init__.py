"""A stand-in for a Windows queue manager, written from MC-MQSRM and sharing no code with Forebay.

It refuses whatever the specification says a message MUST NOT be. It has never met Windows.
"""
