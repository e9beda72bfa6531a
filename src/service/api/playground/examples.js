// What the editor and the notebook start with.

/** @type {Record<string, Record<string, string>>} Each language's files, by their paths. */
const PROGRAMS = {
  python: {
    "main.py": `import ctypes
import os

from greeting import greet

name = input("What is your name? ")
print(greet(name))

# The sandbox refuses this system call, and the result says so.
libc = ctypes.CDLL(None, use_errno=True)
if libc.mount(None, None, None, 0, None) != 0:
    print("mount:", os.strerror(ctypes.get_errno()))
`,
    "greeting.py": `def greet(name):
    return f"Hello, {name}!"
`,
  },
  bash: {
    "main.sh": `read -rp "What is your name? " name
echo "Hello, $name! This is all that you can see:"
ls /
`,
  },
  javascript: {
    "main.mjs": `import { createInterface } from "node:readline/promises";

const lines = createInterface(process.stdin, process.stdout);
const name = await lines.question("What is your name? ");
console.log(\`Hello, \${name}!\`);
lines.close();
`,
  },
  typescript: {
    "main.ts": `type Point = { x: number; y: number };

const length = ({ x, y }: Point): number => Math.hypot(x, y);
console.log(length({ x: 3, y: 4 }));
`,
  },
  c: {
    "main.c": String.raw`#include <stdio.h>

int main(void) {
    char name[64];
    printf("What is your name? ");
    if (scanf(" %63[^\n]", name) == 1)
        printf("Hello, %s!\n", name);
}
`,
  },
  cpp: {
    "main.cpp": String.raw`#include <iostream>
#include <string>

int main() {
    std::string name;
    std::cout << "What is your name? ";
    std::getline(std::cin, name);
    std::cout << "Hello, " << name << "!\n";
}
`,
  },
  rust: {
    "main.rs": `use std::io;

fn main() -> io::Result<()> {
    println!("What is your name?");
    let mut name = String::new();
    io::stdin().read_line(&mut name)?;
    println!("Hello, {}!", name.trim());
    Ok(())
}
`,
  },
  java: {
    "Main.java": `import java.util.Scanner;

public class Main {
    public static void main(String[] args) {
        System.out.print("What is your name? ");
        String name = new Scanner(System.in).nextLine();
        System.out.println("Hello, " + name + "!");
    }
}
`,
  },
  csharp: {
    "Main.cs": `Console.Write("What is your name? ");
var greeter = new Greeter(Console.ReadLine());
Console.WriteLine(greeter.Greet());
`,
    "Greeter.cs": `record Greeter(string Name)
{
    public string Greet() => $"Hello, {Name}!";
}
`,
  },
  go: {
    "main.go": String.raw`package main

import "fmt"

func main() {
    var name string
    fmt.Print("What is your name? ")
    fmt.Scanln(&name)
    fmt.Printf("Hello, %s!\n", name)
}
`,
  },
  ruby: { "main.rb": 'print "What is your name? "\nputs "Hello, #{gets.chomp}!"\n' },
  php: {
    "main.php": '<?php\necho "What is your name? ";\n$name = trim(fgets(STDIN));\necho "Hello, $name!\\n";\n',
  },
  perl: {
    "main.pl": 'print "What is your name? ";\nchomp(my $name = <STDIN>);\nprint "Hello, $name!\\n";\n',
  },
  lua: { "main.lua": 'io.write("What is your name? ")\nprint("Hello, " .. io.read() .. "!")\n' },
  r: { "main.r": "print(summary(c(2, 3, 5, 7, 11)))\n" },
  kotlin: { "main.kt": 'fun main() {\n    println("Hello, world!")\n}\n' },
  haskell: { "main.hs": 'main :: IO ()\nmain = putStrLn "Hello, world!"\n' },
  pascal: { "main.pas": "program Hello;\nbegin\n    writeln('Hello, world!');\nend.\n" },
  fortran: { "main.f90": 'program hello\n    print *, "Hello, world!"\nend program\n' },
  sql: { "main.sql": "SELECT value, value * value FROM generate_series(1, 5);\n" },
};

export const EXAMPLE_CELLS = [
  `# Variables last from one cell to the next.
days = [1, 2, 3, 4, 5]
runs = [120, 180, 150, 260, 310]
sum(runs)`,
  `# If the host lacks pandas and matplotlib, press Restart and name them under Packages.
import pandas as pd

table = pd.DataFrame({"day": days, "runs": runs})
table`,
  `table.plot.bar(x="day", rot=0, figsize=(6, 2.5));`,
];

/** @param {string} language The operator's own languages start with an empty file. */
export function exampleFiles(language) {
  return Object.entries(PROGRAMS[language] ?? { main: "" }).map(([path, content]) => ({ path, content }));
}
