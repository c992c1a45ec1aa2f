#!/bin/bash
if [[ $(</version) == 1.2 && $FROM_IMAGE == yes ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
