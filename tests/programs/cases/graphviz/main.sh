echo 'digraph { a -> b }' | dot -Tpng -o graph.png 2>&1
echo "exit $?"; head -c 4 graph.png | tail -c 3; echo
