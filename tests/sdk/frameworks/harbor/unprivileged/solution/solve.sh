#!/bin/bash
whoami >~/me
