#!/bin/bash
# It sorts as text, so the reward must be 0.
sort numbers.txt >sorted.txt
