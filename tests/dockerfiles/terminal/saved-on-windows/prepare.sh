#!/bin/sh
set -eu
{
    printf '\357\273\277'
    sed 's/\\$/\\ /; s/$/\r/' Dockerfile
} >saved
mv saved Dockerfile
