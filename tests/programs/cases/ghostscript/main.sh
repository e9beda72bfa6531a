echo '/Helvetica findfont 12 scalefont setfont 72 72 moveto (hello) show showpage' > a.ps
ps2pdf a.ps a.pdf && gs -q -sDEVICE=txtwrite -o - a.pdf | grep -o hello
