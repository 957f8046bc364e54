-- One gateway's report and its requests, as one atomic step. policy/allowance.py has the same rules for one machine.
-- KEYS[1] holds each living gateway with the end of its lease. The others are accounts, in the order of the reports.
local batch = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6
local function text(number) return string.format('%.17g', number) end

redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', text(now))
local is_new = redis.call('ZADD', KEYS[1], text(now + batch.lease_s), batch.gateway)
redis.call('EXPIRE', KEYS[1], batch.keep_s)
local living, gateways = {}, redis.call('ZRANGE', KEYS[1], 0, -1)
for _, name in ipairs(gateways) do living[name] = true end

local answers = {}
for place, report in ipairs(batch.reports) do
  local key = KEYS[place + 1]
  local own = 'held:' .. batch.gateway
  local stored, flat = {}, redis.call('HGETALL', key)
  for at = 1, #flat, 2 do stored[flat[at]] = flat[at + 1] end

  -- What each gateway holds is stated whole, so a lost message leaks nothing, and a dead gateway's share lapses.
  local in_flight, reserved = report.in_flight, report.reserved_usd
  for field, value in pairs(stored) do
    local gateway = string.match(field, '^held:(.*)')
    if gateway and not living[gateway] then
      redis.call('HDEL', key, field)
    elseif gateway and field ~= own then
      local count, usd = string.match(value, '(%S+) (%S+)')
      in_flight, reserved = in_flight + count, reserved + usd
    end
  end

  -- Spending is a running total for each gateway, so a report that is sent twice counts once.
  local totals = {}
  for number, period in ipairs(report.periods) do
    local spent = key .. ':' .. period.label
    local before = redis.call('HMGET', spent, 'total', batch.gateway)
    local counted = math.max(tonumber(before[2]) or 0, period.told)
    totals[number] = math.max(tonumber(before[1]) or 0, period.known) + math.max(0, period.own - counted)
    if totals[number] > (tonumber(before[1]) or 0) or period.own > counted then
      redis.call('HSET', spent, 'total', text(totals[number]), batch.gateway, text(period.own))
      redis.call('EXPIRE', spent, batch.keep_s)
    end
  end

  local passed, drawn = math.max(0, now - (tonumber(stored.at) or now)), {}
  for number, bucket in ipairs(report.buckets) do
    local left = math.max(0, (tonumber(stored['drawn' .. number]) or 0) - passed * bucket.rate)
    drawn[number] = bucket.size > 0 and math.max(0, left + bucket.change, bucket.least) or 0
  end

  local verdicts, held, held_usd = {}, report.in_flight, report.reserved_usd
  for number, wanted in ipairs(report.wanted) do
    local limit, wait = '', 0
    local function deny(name, seconds) if limit == '' or seconds > wait then limit, wait = name, seconds end end
    for at, period in ipairs(report.periods) do
      local left = period.budget + wanted[4] - totals[at]
      local headroom = reserved > 1e-9 and wanted[5] or 0
      if period.budget >= 0 and (left <= 0 or wanted[3] > left + 1e-9) then
        deny('spent', period.left_s + 1e9)
      elseif period.budget >= 0 and wanted[3] + reserved + headroom > left + 1e-9 then
        deny('budget', 1)
      end
    end
    if wanted[1] > 0 and report.most_in_flight > 0 and in_flight >= report.most_in_flight then deny('in_flight', 1) end
    for at, bucket in ipairs(report.buckets) do
      local over = drawn[at] + math.min(wanted[at], bucket.size) - bucket.size
      if bucket.size > 0 and over > 1e-9 and wanted[at] > 0 then deny(at == 1 and 'requests' or 'tokens', over / bucket.rate) end
    end
    if limit == '' then
      in_flight, held = in_flight + wanted[1], held + wanted[1]
      reserved, held_usd = reserved + wanted[3], held_usd + wanted[3]
      drawn[1], drawn[2] = drawn[1] + wanted[1], drawn[2] + wanted[2]
    end
    verdicts[number] = {limit, text(limit == 'spent' and wait - 1e9 or wait)}
  end

  redis.call('HSET', key, own, text(held) .. ' ' .. text(held_usd), 'at', text(now),
    'drawn1', text(drawn[1]), 'drawn2', text(drawn[2]))
  redis.call('EXPIRE', key, batch.keep_s)
  answers[place] = {verdicts, {text(totals[1]), text(totals[2])}, {text(drawn[1]), text(drawn[2])}}
end
return {is_new, #gateways, answers}
