#!/bin/sh
seq 50 | awk '{ print "GET /page/" $1, ($1 % 5 ? 200 : 404) }'
