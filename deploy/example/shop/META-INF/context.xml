<Context>
  <!-- Without a pathname, a clean stop ends every session, and the mirror would erase the logins from Redis. -->
  <Manager pathname="SESSIONS.ser"/>
  <JarScanner scanClassPath="false"/>
</Context>
