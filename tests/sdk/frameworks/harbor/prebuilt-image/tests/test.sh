#!/bin/bash
if [[ -f /done ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
