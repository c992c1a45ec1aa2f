#!/bin/bash
tool >/version
