"""From what `--data` names to files on this machine.

source     a text such as owner/name:config:split@2 -> its parts
finding    a source -> its files, by way of the modules below
folders    a folder -> the files of one split
hub        a dataset on the Hub -> the same, at one commit
downloads  URLs -> files in the cache
"""

from shoal._data.sources.finding import Found, find_files
from shoal._data.sources.source import Source, parse_source, share_of, shown_source
