"""Offline jobs: a file of requests in, and a file of results out, in the same order.

That order is all the state there is: an output of N whole lines has answered the first N requests.
"""
