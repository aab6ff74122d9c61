import os
import sys

from fugas_app.cli import main

# As under the `fugas` script, a file in the working folder must not hide one of our packages.
if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
    sys.path.append(sys.path.pop(0))
main()
