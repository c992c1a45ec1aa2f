#!/bin/bash
if [[ $(</home/agent/me) == agent ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
