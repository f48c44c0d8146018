from recommended import tiny as tiny
