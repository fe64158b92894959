-- For wrk: cycles through a file of client addresses, each perhaps with a session id, with a browser's headers.
-- Arguments: the file, a Connection header, and perhaps another shape of request: headers, cookie or post.
local requests, turn = {}, 0

function init(arguments)
  local shape, more, body = arguments[3], "", ""
  if shape == "headers" then
    for number = 1, 31 do
      more = more .. string.format("X-Field-%d: the value of field %d\r\n", number, number)
    end
  elseif shape == "post" then
    body = string.rep("a=1&", 50)
    more = "Content-Type: application/x-www-form-urlencoded\r\nContent-Length: " .. #body .. "\r\n"
  end
  local basket = shape == "cookie" and "basket=" .. string.rep("x", 4096) .. "; " or ""
  local head = table.concat({
    (shape == "post" and "POST " or "GET ") .. wrk.path .. " HTTP/1.1",
    "Host: shop.example",
    "Connection: " .. arguments[2],
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.9",
    "Accept-Encoding: gzip, deflate, br",
    "Referer: https://shop.example/catalogue",
    more .. "Cookie: " .. basket .. "JSESSIONID=",
  }, "\r\n")
  for line in io.lines(arguments[1]) do
    local address, session = line:match("(%S+) ?(%S*)")
    session = session ~= "" and session or "5F3A9C0E7B2D4F6A8C1E3B5D7F9A0C2E"
    -- LuaJIT hashes a long string by a few of its bytes, the last ones among them. With the address elsewhere, the requests collide.
    requests[#requests + 1] = head .. session .. "; theme=dark\r\nX-Forwarded-For: " .. address .. "\r\n\r\n" .. body:sub(1, -17) .. (body == "" and "" or string.format("%16s", address))
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function done(summary)
  local errors = summary.errors
  print(string.format("totals %d %d %d", summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
